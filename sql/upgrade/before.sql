-- The hand-written part of the unreleased migration that runs before any code changes. It brings
-- the tables from the last released format to what sql/ has.

-- The second migration left this behind if calls were waiting for it.
do $$
begin
  if to_regproc('weir_private.wake_workers') is not null then
    drop function weir_private.wake_workers;
  end if;
end
$$;

-- Format 1 let a row be inserted in any state that no transition charges for entering. Running
-- programs rely on that, so it is written into its definitions, until they are next defined.
update weir_private.lifecycles as l
set definition = l.definition || jsonb_build_object('insert_states', array(
  select s.state from jsonb_object_keys(l.definition -> 'states') as s (state)
  where s.state = l.initial or not exists (
    select from jsonb_each(l.definition -> 'transitions') as t
    where t.value ? 'costs' and t.value ->> 'to' = s.state
      and weir_private.from_states(l.definition, t.value) <> array[s.state]
  )
))
where current_setting('pgweir.old_version', true) = '1'
  and l.attached and not l.definition ? 'insert_states';

drop table weir_private.batch_items;

alter table weir_private.lease_holders add column belongs_to text;
alter table weir_private.jobs add column belongs_to text collate "C";

drop index weir_private.jobs_new_by_dedupe_key;

create unique index jobs_new_by_dedupe_key on weir_private.jobs (dedupe_key, job, belongs_to)
where dedupe_key is not null and phase <= 'ready' and claim = 0;

alter table weir_private.receipt_secret add primary key (secret);
alter table weir_private.records alter column subject set statistics 1;

-- Each sequence of ids goes on from where it is.
alter sequence weir_private.history_ids
minvalue -9223372036854775808 start with -9223372036854775808;

do $$
declare
  v_old record;
  v_next bigint;
begin
  for v_old in
    select * from (values ('jobs', 'job'), ('schedules', 'schedule'), ('redactions', 'redaction'))
      t (relation, noun)
  loop
    v_next := pg_catalog.nextval(
      pg_catalog.pg_get_serial_sequence('weir_private.' || v_old.relation, v_old.noun || '_id'));
    execute pg_catalog.format(
      'alter table weir_private.%1$s alter column %2$s_id drop identity; '
      'create sequence weir_private.%2$s_ids minvalue -9223372036854775808; '
      'alter sequence weir_private.%2$s_ids restart with %3$s', v_old.relation, v_old.noun, v_next);
  end loop;
end
$$;
