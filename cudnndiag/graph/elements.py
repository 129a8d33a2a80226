from cudnndiag.core.dtypes import bits_of
from cudnndiag.core.dtypes import logged_dtype as element_named

__all__ = ["bits_of", "element_named"]
