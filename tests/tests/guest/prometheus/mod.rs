//! A real Prometheus scrapes the real daemon.
