"""Read task sets, and draw from them."""
