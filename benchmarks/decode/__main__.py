"""`make bench-decode`: a decoder against genai's builder, and a mixture of experts against its dense form."""

import sys

from benchmarks.decode import against_builder, experts

missed = against_builder.main()
print()
sys.exit(max(missed, experts.main()))
