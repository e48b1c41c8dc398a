"""Moving data between ranks. `plan` and `tiling` are pure; the rest runs plans over MPI."""
