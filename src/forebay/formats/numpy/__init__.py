"""NumPy's npy and npz. A sample is a row of the first axis, and a block a run of rows."""
