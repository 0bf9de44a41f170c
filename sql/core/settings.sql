-- What weir.configure has set. There may be no row, and a null column means the default.
create table weir_private.settings (
  only_row boolean primary key default true constraint settings_has_one_row check (only_row),
  max_reason_length integer
  constraint reason_length_is_sane check (max_reason_length between 1 and 100000),
  rate_key_prefix text,
  keep_finished_jobs interval
);

create view weir.settings as
select
  coalesce(chosen.max_reason_length, 1000) as max_reason_length,
  coalesce(chosen.rate_key_prefix, 'weir') as rate_key_prefix,
  coalesce(chosen.keep_finished_jobs, '1 day') as keep_finished_jobs
from (values (true)) as one (only_row)
left join weir_private.settings as chosen on one.only_row = chosen.only_row;

comment on view weir.settings is 'What weir.configure has set, or else the defaults.';

-- Makes changes to settings, definitions and grants take turns, until the transaction ends.
create function weir_private.lock_configuration() returns void
language plpgsql as $$
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  insert into weir_private.settings (only_row) values (true)
  on conflict (only_row) do update set only_row = true;
end
$$;

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null,
  keep_finished_jobs interval default null
) returns setof weir.settings
language plpgsql rows 1 set search_path = pg_catalog, pg_temp as $$
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;
  perform weir_private.valid_name('rate_key_prefix', coalesce(rate_key_prefix, '-')),
          weir_private.valid_duration('keep_finished_jobs', coalesce(keep_finished_jobs, '1 day'));

  perform weir_private.lock_configuration();
  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = coalesce(configure.rate_key_prefix, s.rate_key_prefix),
      keep_finished_jobs = coalesce(configure.keep_finished_jobs, s.keep_finished_jobs);
  return query select * from weir.settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, the prefix of the rate limit keys that
transitions use, and how long the sweep leaves completed, skipped and cancelled jobs. What is left
out stays as it was. Returns the settings.';

-- Returns the reason, or raises if it is longer than the setting allows.
create function weir_private.valid_reason(reason text) returns text
language plpgsql stable as $$
begin
  return weir_private.valid_text(
    'reason', reason, (select s.max_reason_length from weir.settings s));
end
$$;
