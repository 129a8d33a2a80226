"""Finds attentions in cuDNN's log and in error text."""

from cudnndiag.logs.reader import Reader

READER = Reader()
