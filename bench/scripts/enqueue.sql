select * from weir.enqueue_job('send', '{"to": 1}');
