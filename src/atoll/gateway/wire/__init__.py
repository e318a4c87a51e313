"""The three wire formats, each a thin translation to and from one internal form."""
