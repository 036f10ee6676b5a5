"""Airflow's simple auth manager knows only roles. This one keeps DAGs named private_* to the admin."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **request):
        is_private = bool(details and details.id and details.id.startswith("private"))
        allowed = not is_private or user.get_name() == "admin"
        return allowed and super().is_authorized_dag(user=user, details=details, **request)
