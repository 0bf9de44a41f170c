"""The parameters of the SQL functions, in order, so that an argument's position gives its name.

A test compares them with the catalog. A function's try_ form has the same ones.
"""

from functools import cache

PARAMETERS = {
    "acquire_lease": "key ttl slots",
    "add_credits": "owner amount description bucket metadata idempotency_key expires_at",
    "add_money": "owner amount currency description bucket metadata idempotency_key expires_at",
    "admit": "request ttl idempotency_key holder description metadata",
    "adopt_subjects": "lifecycle after_subject batch_size",
    "apply_transition": "lifecycle subject transition actor reason payload changes system "
    "expected_version idempotency_key receipt",
    "apply_transitions": "lifecycle subjects transition actor reason payload changes system "
    "idempotency_key atomic",
    "begin_import": "lifecycle actor reason",
    "break_lease": "key",
    "cancel_allowance": "owner bucket",
    "cancel_job": "job_id",
    "cancel_schedule": "lifecycle subject schedule_id",
    "capture_hold": "owner hold_id amount allow_overdraft description metadata",
    "check_admission": "request",
    "check_breaker": "key max_failures",
    "check_deduction": "owner amount bucket allow_overdraft spender",
    "check_health": "patience",
    "check_rate_limit": "key max_hits per cost",
    "check_rollback": "lifecycle subject actor reason to_history_id system expected_version "
    "idempotency_key",
    "check_transition": "lifecycle subject transition actor reason payload changes system "
    "expected_version idempotency_key receipt",
    "claim_hold": "owner hold_id holder ttl",
    "configure": "max_reason_length rate_key_prefix keep_finished_jobs",
    "configure_credits": "minimum_balance allow_overdraft bucket owner unset",
    "configure_money": "bucket currency scale",
    "credit_available": "owner bucket",
    "credit_balance": "owner bucket as_of",
    "credit_buckets": "owner",
    "credit_statement": "owner bucket after_entry_id max_entries newest_first",
    "credit_total": "owner buckets as_of",
    "credit_usage": "owner since until every by bucket time_zone",
    "declare_periodic_jobs": "schedules starting",
    "deduct_credits": "owner amount description bucket metadata idempotency_key allow_overdraft "
    "spender",
    "deduct_money": "owner amount currency description bucket metadata idempotency_key "
    "allow_overdraft spender",
    "define_lifecycle": "definition",
    "delete_job": "job_id",
    "detach_lifecycle": "lifecycle",
    "drop_lifecycle": "lifecycle",
    "end_import": "lifecycle",
    "enqueue_job": "job args queue priority run_at max_attempts dedupe_key backoff limit_key "
    "on_duplicate",
    "enqueue_jobs": "jobs",
    "extend_admission": "ticket ttl",
    "extend_expiry": "lifecycle subject by actor reason",
    "extend_hold": "owner hold_id ttl",
    "finish_hold": "owner hold_id holder used allow_overdraft",
    "finish_jobs": "outcomes",
    "freeze_subject": "lifecycle subject until actor reason",
    "grant_access": "role level",
    "has_jobs": "queues jobs",
    "hold_credits": "owner amount ttl bucket description metadata idempotency_key allow_overdraft "
    "spender",
    "jobs_to_stop": "worker",
    "label_jobs": "labels",
    "list_page_statuses": "lifecycle subjects",
    "list_page_transitions": "lifecycle subjects actor system",
    "list_transitions": "lifecycle subject actor system",
    "modify_credits": "owner amount description bucket metadata idempotency_key allow_overdraft "
    "spender",
    "modify_credits_batch": "changes atomic",
    "modify_money": "owner amount currency description bucket metadata idempotency_key "
    "allow_overdraft spender",
    "money_balance": "owner currency bucket as_of",
    "override_state": "lifecycle subject state actor reason",
    "pause_queue": "queue",
    "prune_history": "older_than batch_size",
    "record_failure": "key decay",
    "redact_actor": "actor",
    "redact_credits": "owner",
    "redact_subject": "lifecycle subject",
    "refund_credits": "owner entry_id amount description metadata idempotency_key",
    "release_hold": "owner hold_id",
    "release_lease": "key token",
    "remove_budget": "owner spender every bucket",
    "renew_admission": "ticket ttl",
    "renew_hold": "owner hold_id holder ttl",
    "renew_jobs": "claims ttl",
    "renew_lease": "key token ttl",
    "report_progress": "job_id claim progress",
    "reset_breaker": "key",
    "reset_rate_limit": "key per",
    "resume_queue": "queue",
    "retry_job": "job_id",
    "retry_schedule": "lifecycle subject schedule_id actor reason",
    "revoke_access": "role",
    "revoke_grant": "owner entry_id amount description metadata idempotency_key",
    "rollback_transition": "lifecycle subject actor reason to_history_id system expected_version "
    "idempotency_key",
    "run_calls": "calls",
    "schedule_transition": "lifecycle subject transition run_at actor reason",
    "seconds_to_next_job": "queues jobs",
    "set_allowance": "owner amount every bucket anchor time_zone rollover_max on_change",
    "set_budget": "owner spender max every bucket anchor time_zone",
    "set_credits": "owner balance description bucket metadata idempotency_key allow_overdraft",
    "set_expiry": "lifecycle subject expires_at actor reason",
    "set_minimum_balance": "owner minimum_balance bucket",
    "set_money": "owner balance currency description bucket metadata idempotency_key "
    "allow_overdraft",
    "settle_admission": "ticket credits costs description metadata",
    "spend_rate_limit": "key max_hits per cost",
    "spend_rate_limit_batch": "hits skip_locked",
    "spend_rate_limits": "limits",
    "spend_transition_hits": "lifecycle subject transition actor version",
    "subject_history": "lifecycle subject before_history_id max_rows",
    "subject_status": "lifecycle subject",
    "tick_periodic_job": "name cron time_zone next_tick_at",
    "transfer_credits": "from_owner to_owner amount description bucket metadata idempotency_key "
    "allow_overdraft spender",
    "unfreeze_subject": "lifecycle subject actor",
    "unwatch_budget": "owner spender share job every bucket",
    "unwatch_credits": "owner below job bucket",
    "validate_lifecycle": "definition",
    "verify_credits": "owner",
    "watch_budget": "owner spender share job every bucket",
    "watch_credits": "owner below job bucket",
    "worker_claims": "worker",
}


@cache
def parameters_of(function: str) -> tuple[str, ...]:
    """The names of the parameters of `weir.<function>`; none if it is not listed."""
    return tuple(PARAMETERS.get(function.removeprefix("try_"), "").split())
