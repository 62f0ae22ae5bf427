"""Params files: suites of cases, written as YAML."""
