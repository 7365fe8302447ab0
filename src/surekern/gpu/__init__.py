"""What the Triton kernels share. It knows no operator."""
