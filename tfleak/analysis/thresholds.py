"""Where the verdicts begin."""

MIB = 1 << 20

MIN_LEAK = 16 * MIB
MIN_NOTICEABLE_GROWTH = 4 * MIB  # steady growth from here to MIN_LEAK is inconclusive
MIN_REPETITIONS = 6  # one of warm-up, then four rises
MIN_RETAINED = 75 * MIB
MIN_SLACK = 150 * MIB
MIN_SLACK_SHARE = 0.25
