"""Find the answer in a generated reply: a choice, a number, a few words or a program."""
