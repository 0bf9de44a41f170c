\set listing 2 * (random(0, :subjects / 2 / :clients - 1) * :clients + :client_id) + 1
with moved as (update floor_listings set status = 'active' where id = :listing returning id)
insert into floor_history (lifecycle, subject, kind, transition, from_state, to_state, version, created_at)
select 'listing', id, 'transition', 'reopen', 'closed', 'active', 1, clock_timestamp() from moved;
with moved as (update floor_listings set status = 'closed' where id = :listing returning id)
insert into floor_history (lifecycle, subject, kind, transition, from_state, to_state, version, created_at)
select 'listing', id, 'transition', 'close', 'active', 'closed', 1, clock_timestamp() from moved;
