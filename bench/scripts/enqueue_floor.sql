insert into floor_jobs (job, args) values ('send', '{"to": 1}');
