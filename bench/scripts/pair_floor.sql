\set listing random(0, :subjects / :clients - 1) * :clients + :client_id
with moved as (update floor_listings set status = 'active' where id = :listing returning id)
insert into floor_history (listing_id, state) select id, 'active' from moved;
with moved as (update floor_listings set status = 'closed' where id = :listing returning id)
insert into floor_history (listing_id, state) select id, 'closed' from moved;
