"""Plain English, for witnesses and for calibration."""

SENTENCES = (
    "The ferry leaves at seven, unless the fog is too thick.",
    "I wanted to like this film, but the second half drags.",
    "How long should bread dough rise in a cold kitchen?",
    "A warm, funny and beautifully acted story.",
    "The committee put off its vote on the new bridge until March.",
    "Neither good nor bad, it simply goes on for two hours.",
    "Prices rose by 3.2% last year, mostly because of rent and fuel.",
    "Please restart the server after you change the password!",
    "Some of the jokes land and some do not.",
    "Bees find their way home by the angle of the sun, even when clouds hide it, and tell the others where they were.",
    "It is what it is.",
    "The soup was cold, the waiter was kind, and the view made up for most of it.",
)
