"""What readers see of the results: the scorecard, the README's table and its pictures."""
