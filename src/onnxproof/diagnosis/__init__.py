"""Where a fault is, at which stage it arose, and the smallest input that shows it."""
