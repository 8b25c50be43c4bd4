"""The weights that verdicts move, and a rank's own local step away from them."""
