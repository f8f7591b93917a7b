"""Call sites, kernels, and putting the one in place of the other. Private."""
