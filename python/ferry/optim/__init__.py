"""Optimizers. Their options and formulas are PyTorch's, and each updates all its parameters in a few launches."""

from .._table.optim import *
from . import lr_scheduler as lr_scheduler
from .optimizer import Optimizer as Optimizer
