"""`python -m tf_accum` is `tf-accum`."""

import sys

from tf_accum.cli.main import main

sys.exit(main())
