"""`steadyloader report`: the findings on the terminal, or as a page with plots."""
