"""What `msa-dist tune` does: it searches for the fastest correct tiles of the Triton kernels."""
