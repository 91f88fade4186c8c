"""The one sort that kernels know: of each row, as signed integers of the elements' size.

Words that `are_normal`, positive floats have the same order as those, which more processors can compare at 64 bits.
"""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

sort_words_p = Primitive("sort_words")
sort_words_p.def_abstract_eval(lambda x, **_: x)


@sort_words_p.def_impl
def _sorted(x: Any, are_normal: bool = False) -> Any:
    return lax.bitcast_convert_type(lax.sort(lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))), x.dtype)
