"""The numbers that workers, producers and the checker agree on."""

LEASE_S = 2
SILENCE_TIMEOUT_S = 2  # before a silent connection is given up; scaled down like the lease
AT_ONCE = 2  # of the type `limited`
RATE_MAX, RATE_PER_S = 5, 0.25  # of the type `rated`
DELAY_S = 0.3
FAR_S = 86_400  # work that is still waiting when the run ends
LOT, BATCH = 200, 20  # the items that a command is given, and how many it takes at a time
