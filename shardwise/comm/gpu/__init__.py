"""Ways of moving blocks that live on GPUs, and the choice between them."""
