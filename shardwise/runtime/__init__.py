"""DistTensor, ops and their calls, the one dispatcher, and the tape."""
