create type weir.health_finding as (
  topic text,
  severity text,
  message text
);

comment on type weir.health_finding is
'`severity` is problem if a limit may not hold or work is not getting done, and else warning.';
