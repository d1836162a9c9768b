"""Every setting, declared once. Python's options, the flags, the protocols and the manual's tables come from here."""
