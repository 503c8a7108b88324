import sys

from flax_cached_attn.cli import main

sys.exit(main())
