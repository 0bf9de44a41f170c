-- Changes to the tables of sql/lifecycles.

alter table weir_private.lifecycles
add constraint revisions_count_from_one check (revision >= 1),
add constraint key_kind_is_known check (key_kind in ('integer', 'uuid', 'text'));

alter table weir_private.states
add constraint ttl_has_one_source check (ttl is null or expires_at is null),
add constraint ttl_has_a_way_out
check (expires_via is not null or num_nonnulls(ttl, expires_at) = 0);

alter table weir_private.transitions
add constraint run_by_is_known check (run_by in ('user', 'system', 'any')),
add constraint hooks_are_effects check (has_effects or not has_hooks);

alter table weir_private.records
add constraint head_is_in_own_history check (head_id >= first_history_id) not valid;

alter table weir_private.history add constraint charge_has_owner_and_entry
check ((charged_owner is null) = (charge_entry_id is null)) not valid;

alter table weir_private.schedules
add constraint schedule_kind_is_known check (kind in ('expiry', 'warning', 'transition')) not valid,
add constraint schedule_status_is_known
check (status in ('pending', 'waiting', 'running', 'failed')) not valid;
