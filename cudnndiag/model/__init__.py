"""Plain data: convolutions, evidence, findings and reports. Imports nothing from the other packages."""
