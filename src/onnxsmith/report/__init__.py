"""The pages that show the evidence, and the sentences that they share with the terminal."""
