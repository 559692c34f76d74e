"""HDF5 files of arrays and JSON. Each result says for itself which arrays it is made of."""
