"""The legacy calls that are explained and not run: batch norm, RNN, CTC, grid sampling, pooling and others."""
