"""The numbers that workers, producers and the checker agree on."""

LEASE_S = 2
SILENCE_TIMEOUT_S = 2  # before a silent connection is given up; scaled down like the lease
AT_ONCE = 2  # of the type `limited`
RATE_MAX, RATE_PER_S = 5, 0.25  # of the type `rated`
DELAY_S = 0.3
FAR_S = 86_400  # work that is still waiting when the run ends
LOT, BATCH = 200, 20  # the items that a command is given, and how many it takes at a time
TIMEOUT_S, OVERRUN_S = 0.1, 0.4  # of slow work, and how long its first attempt really takes

# The app `shop` has two versions. The new one has looser limits, another queue for `moving`, and a quicker schedule.
OLD, NEW = "old", "new"
LOOSER = 3  # times the limits of the old version
PERIOD_S = {OLD: 1, NEW: 0.6}  # of the schedule `pulse`
# The app `billing` shares the store, and has a type and a schedule with the same names as shop's.
SHOP, BILLING = "shop", "billing"
