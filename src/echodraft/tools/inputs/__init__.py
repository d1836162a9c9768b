"""Reading users' files of prompts, for every command that takes them."""
