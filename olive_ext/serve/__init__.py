"""Answers over HTTP. `service` and `ensemble` also go into packages, so they import no web framework."""
