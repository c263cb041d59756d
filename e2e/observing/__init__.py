"""`warmroute status`, the dashboard and the alerts, against real processes and a real Prometheus."""
