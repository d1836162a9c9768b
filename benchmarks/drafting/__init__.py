"""How good are the guesses, and what do they cost?"""
