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
