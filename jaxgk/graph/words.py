"""The one sort that kernels know: of each row, as signed integers of the elements' size."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

sort_words_p = Primitive("sort_words")
sort_words_p.def_abstract_eval(lambda x: x)


@sort_words_p.def_impl
def _sorted(x: Any) -> Any:
    return lax.bitcast_convert_type(lax.sort(lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))), x.dtype)
