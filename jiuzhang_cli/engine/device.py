"""Where ponds live."""

import numpy as np
from torch import Tensor


def to_host(tensor: Tensor) -> np.ndarray:
    """The one way that values leave a device. A pond with a shape and no memory reads as zeros."""
    if tensor.is_meta:
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))
    return tensor.cpu().numpy()
