"""From changes that might help to the fixes that a report offers."""
