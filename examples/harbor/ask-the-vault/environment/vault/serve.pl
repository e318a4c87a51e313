use IO::Socket::INET;

$SIG{PIPE} = 'IGNORE';
$SIG{TERM} = sub { exit };
my $code = int rand 1e9;
my $server = IO::Socket::INET->new(LocalPort => 7000, Listen => 16) or die $!;
while (my $client = $server->accept) { print $client "$code\n"; close $client }
