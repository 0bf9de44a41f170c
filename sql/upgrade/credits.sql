-- Changes to the tables of sql/credits.

alter table weir_private.credit_holds add column holder text, add column spender text[] collate "C";

alter table weir_private.credit_entries add column spender text[] collate "C";

-- With `due_at` in the past, each owner's next write works out the true one.
alter table weir_private.credit_owners
add column rules jsonb,
add column due_at timestamptz not null default '-infinity';

update weir_private.credit_owners as o set rules = own.rules
from (
  select owner, pg_catalog.jsonb_object_agg(bucket, rules) as rules
  from (
    select owner, bucket, pg_catalog.jsonb_agg(rule) as rules
    from (
      select owner, bucket, 'settings' as rule from weir_private.credit_owner_settings
      union
      select owner, bucket, 'holds' as rule from weir_private.credit_holds
      where captured is null
    ) as kept
    group by owner, bucket
  ) as by_bucket
  group by owner
) as own
where o.owner = own.owner;

alter table weir_private.credit_grants
add column from_allowance boolean not null default false,
add column renews boolean not null default false;

drop index weir_private.credit_grants_due;
create index credit_grants_due on weir_private.credit_grants (expires_at) where live and not renews;

create index credit_grants_in_line
on weir_private.credit_grants (owner, bucket, expires_at, grant_id) where live;

alter table weir_private.credit_entries
add constraint entry_changes_the_balance check (amount <> 0) not valid;

alter table weir_private.credit_draws
add constraint draw_changes_the_grant check (amount <> 0) not valid;

alter table weir_private.credit_holds
add constraint capture_is_not_negative check (captured >= 0) not valid,
add constraint settled_hold_has_answer check ((captured is null) = (settlement is null)) not valid;

alter table weir_private.credit_pins
add constraint reservation_is_positive check (amount > 0) not valid;

alter table weir_private.credit_currencies
add constraint scale_fits_bigint check (scale between 0 and 18);

\ir ../credits/plan_tables.sql
\ir ../credits/watch_tables.sql
