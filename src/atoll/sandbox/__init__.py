"""Places where model-written commands run, behind one protocol."""
