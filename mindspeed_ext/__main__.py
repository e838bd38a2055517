"""`python -m mindspeed_ext` is `mindspeed-ext`."""

import sys

from mindspeed_ext.cli import main

sys.exit(main())
