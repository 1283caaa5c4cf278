"""The layers and losses as functions. Every op is here, as it is in `ferry`."""

from .._functions import *
from .._table.functions import *
