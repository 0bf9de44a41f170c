create view weir_private.levels (level, rank, marker) as
values
  ('monitor', 0, 'weir_private.level_monitor()'),
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

-- The public functions and views that each level adds; a try_ form goes with its plain one.
-- Whatever is not named here is for the installing role alone.
create view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('monitor', array['gauges', 'schema_version']),
  ('read', array[
    'check_health', 'parse_duration', 'settings', 'format_duration', 'read_clock',
    'credit_owners', 'find_jobs', 'find_limit_keys', 'limits', 'recent_activity',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'credit_allowances', 'credit_budgets', 'money_balance', 'money_buckets', 'verify_credits',
    'credit_draws', 'credit_requests', 'credit_usage', 'credit_watches', 'budget_watches',
    'find_allowance', 'find_request', 'list_budgets', 'list_draws', 'list_grants',
    'find_subscription', 'list_tickets', 'list_unpaid_usage',
    'credit_accounts', 'id_in_bucket', 'in_currency', 'to_minor_units', 'tickets', 'unpaid_usage',
    'allowance_watches', 'closings', 'credit_movements', 'credit_summary', 'plan_value', 'plans',
    'subscription_changes', 'subscriptions',
    'breakers', 'check_admission', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'paused_queues', 'queues',
    'declared_jobs', 'job_groups', 'next_tick', 'periodic_jobs',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'table_key',
    'subject_status', 'subjects', 'list_page_statuses', 'list_page_transitions'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'claim_hold', 'finish_hold', 'renew_hold', 'report_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limit_batch', 'spend_rate_limits', 'run_calls',
    'admit', 'extend_admission', 'renew_admission', 'settle_admission',
    'abandon_admission', 'free_idempotency_key', 'report_usage', 'settle_unadmitted',
    'enqueue_job', 'enqueue_jobs', 'cancel_job_group', 'close_job_group', 'open_job_group',
    'delete_periodic_job', 'pause_periodic_job', 'resume_periodic_job', 'set_periodic_job',
    'apply_transitions',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'collect_unpaid', 'record_lost_usage', 'record_usage', 'record_usage_batch',
    'close_books', 'close_books_step',
    'clear_budget', 'close_owner', 'subscribe', 'unsubscribe', 'unwatch_allowance',
    'watch_allowance',
    'cancel_allowance', 'remove_budget', 'set_allowance', 'set_budget',
    'set_minimum_balance', 'unwatch_budget', 'unwatch_credits', 'watch_budget', 'watch_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'has_jobs', 'jobs_to_stop', 'report_progress', 'worker_claims',
    'cancel_jobs', 'retry_jobs', 'take_burials', 'operator_actions', 'record_action',
    'declare_jobs', 'declare_periodic_jobs', 'tick_periodic_jobs',
    'begin_import', 'cancel_schedule', 'end_import', 'freeze_subject', 'schedule_transition',
    'set_expiry', 'unfreeze_subject', 'keep_table_key',
    'extend_expiry', 'retry_schedule', 'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;
