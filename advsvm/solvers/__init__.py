"""From a problem to candidates, and the one loop that retries until the checker is satisfied."""
